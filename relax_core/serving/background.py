"""An event loop on a thread of its own, for callers that have none."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any


class Background:
    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self.loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def start[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def wait[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.start(coroutine).result()

    def call[T](self, function: Callable[[], T]) -> T:
        async def on_loop() -> T:
            return function()

        return self.wait(on_loop())

    def spawn(self, *coroutines: Coroutine[Any, Any, None]) -> None:
        """Start them and return at once. `close` waits for them."""

        def start() -> None:
            for task in map(self.loop.create_task, coroutines):
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

        self.loop.call_soon_threadsafe(start)

    def close(self) -> None:
        async def finish() -> None:
            await asyncio.gather(*self._tasks)

        self.wait(finish())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
