// A saved page, or a tab left open, outlives its record. Each part that claims something has a stand-in for then.
function retire() {
  const over = [...document.querySelectorAll("[data-expires]")].filter(part => Date.now() >= 1000 * part.dataset.expires);
  for (const part of over) part.replaceWith(part.querySelector(":scope > template").content);
  if (over.length) retire();
}
retire();
setInterval(retire, 60000);
