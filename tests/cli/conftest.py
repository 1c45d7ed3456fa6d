from tests.clicks.conftest import clean, cli, pa, real, write  # noqa: F401
