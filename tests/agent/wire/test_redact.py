from ctxcert_agent.wire.redact import without_key, without_quotes

SECRET_CODE = "def trade_secret_algorithm(customers):\n    return {{'rate': customers * 1999}}\n\n"


def test_errors_lose_quotes_of_private_text_even_when_cut_off():
    assert without_quotes(f"bad input: {SECRET_CODE[:30]}...", SECRET_CODE) == "bad input: [redacted]"
    for quote in (r"# 123456789012\n\nx\nPW = \"hunter2\"", r"PW = \"hunter2\"\nx"):
        assert without_quotes(f"bad input: {quote}", 'x\nPW = "hunter2"\n') == "bad input: [redacted]"
    assert without_key("got sk-hunter2hu...", "sk-hunter2hunter2") == "got [redacted]..."
