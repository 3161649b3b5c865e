import sys

import tidegate

with tidegate.Limiter("9/366 days", name="shared", store=sys.argv[1], timeout=60) as limiter:
    for _ in range(3):
        assert limiter.allow("clé")
        assert limiter.allow(42)
    print("spent", flush=True)
    input()
    assert not limiter.peek("clé".encode()) and not limiter.peek("42")
