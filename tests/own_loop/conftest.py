import pytest


@pytest.fixture
def on(ranks):
    """`on(function, backend, *args)` runs `function(backend, *args)` on as many ranks as the backend is for."""
    return lambda function, backend, *args, **kwargs: ranks(1 if backend == "single" else 2)(
        function, backend, *args, **kwargs
    )
