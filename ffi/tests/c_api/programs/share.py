import sys
import time

import tidegate

with tidegate.Limiter("9/366 days", name="shared", store=sys.argv[1], timeout=60) as limiter:
    for _ in range(3):
        assert limiter.allow("clé")
        assert limiter.allow(42)
    limiter.flush(60)
    print("spent", flush=True)
    input()
    while limiter.peek("clé".encode()) or limiter.peek("42"):
        time.sleep(0.002)
