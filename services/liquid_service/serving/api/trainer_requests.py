"""Pass a request to the trainer's thread, and wait for its result."""

import asyncio
from concurrent.futures import Future

from liquid_service.errors import RejectedError, UnavailableError
from liquid_service.node import Node
from liquid_service.state.trainer_state import SnapshotInfo
from liquid_service.training.trainer import ReplacementRequest

TRAINER_TIMEOUT_SECONDS = 30


def require_trainer(node: Node) -> None:
    if node.role != "trainer":
        raise RejectedError(f"this process is a {node.role}: send the request to the active trainer", "conflict")


async def replace_model(node: Node, request: ReplacementRequest) -> SnapshotInfo:
    """Return the snapshot with which the trainer has applied `request`."""
    require_trainer(node)
    future: Future[SnapshotInfo] = Future()
    node.controls.replacement_requests.put((request, future))
    return await wait_for_trainer(future)


async def wait_for_trainer[T](future: Future[T]) -> T:
    """Wait for the result of a request to the trainer. The timeout applies only until the trainer starts on it."""
    asyncio_future = asyncio.wrap_future(future)
    await asyncio.wait([asyncio_future], timeout=TRAINER_TIMEOUT_SECONDS)
    if future.cancel():  # fails if the future is running or done
        raise UnavailableError(
            f"the trainer did not start the request within {TRAINER_TIMEOUT_SECONDS} s, and nothing changed"
        )
    return await asyncio_future
