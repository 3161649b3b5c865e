"""A proxy that puts a Redis a round trip away."""

import asyncio
import contextlib
import threading


async def relay(reader, writer, delay):
    """Holds each piece from its own arrival, so pipelined calls overlap as on a long link."""
    loop, held = asyncio.get_running_loop(), asyncio.Queue()

    async def deliver():
        while True:
            due, piece = await held.get()
            await asyncio.sleep(due - loop.time())
            writer.write(piece)

    delivering = asyncio.create_task(deliver())
    try:
        with contextlib.suppress(ConnectionError):
            while piece := await reader.read(1 << 16):
                held.put_nowait((loop.time() + delay, piece))
    finally:
        delivering.cancel()
        writer.close()


@contextlib.contextmanager
def distant(redis, round_trip):
    """Gives the proxy's URL. It runs on a thread of its own."""

    async def link(requests, client):
        with contextlib.suppress(asyncio.CancelledError):
            replies, server = await asyncio.open_connection("127.0.0.1", redis.port)
            await asyncio.gather(relay(requests, server, 0), relay(replies, client, round_trip))

    async def end():
        proxy.close()
        links = asyncio.all_tasks() - {asyncio.current_task()}
        for task in links:
            task.cancel()
        await asyncio.gather(*links, return_exceptions=True)

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        proxy = loop.run_until_complete(asyncio.start_server(link, "127.0.0.1", 0))
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        try:
            yield f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.run_until_complete(end())
