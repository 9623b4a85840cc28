"""The elements of inline SVG that both kinds of chart are made of.

Colours and dashes are classes in style.css. Whatever a colour says, a shape, dash, hatching or word says too.
"""

from xml.etree.ElementTree import Element, SubElement, tostring

from markupsafe import Markup

from ctxcert.text.printable import printable

WIDTH = 340  # of every chart. A phone shows that at nearly full size, so the text stays readable.
MOST_LABELS = 8  # along the horizontal axis


def canvas(height: float, description: str) -> Element:
    """Return an empty chart. A screen reader reads the description in its place."""
    attributes = {
        "viewBox": f"0 0 {WIDTH} {height:.0f}",
        "role": "img",
        "aria-label": printable(description),
        "class": "chart",
    }
    return Element("svg", attributes)


def add(parent: Element, tag: str, style: str = "", text: str = "", **attributes: float | str) -> Element:
    """Add an element and return it. `style` is its class, and numbers are written with one decimal."""
    child = SubElement(parent, tag)
    for name, value in attributes.items():
        child.set(name, value if isinstance(value, str) else f"{value:.1f}")
    if style:
        child.set("class", style)
    child.text = printable(text)
    return child


def as_markup(chart: Element) -> Markup:
    """Return a chart for a template. ElementTree has escaped all text in it."""
    return Markup(tostring(chart, "unicode"))
