from tests.core.conftest import fleet

__all__ = ["fleet"]
