from tests.support.readers import CLIENTS, go  # noqa: F401  # TEMPORARY
