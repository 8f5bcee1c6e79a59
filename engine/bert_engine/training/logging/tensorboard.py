"""TensorBoard's events. Its own writers use a thread, where a full disk ends in a traceback that nobody can catch."""

import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path


class TensorBoardLog:
    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._event, self._writer = Event, RecordWriter((folder / name).open("wb", buffering=0))
        self._add(file_version="brain.Event:2")
        # This hides what an earlier file holds of the steps that the run takes again.
        self._add(step=step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START))

    def write(self, record: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in record.items() if name != "step"]
        self._add(step=record["step"], summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _add(self, **fields: object) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
