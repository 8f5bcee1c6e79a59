from engine.tasks import task_named
from engine.training.config import RunConfig
from engine.training.run import run


def pretrain(config: RunConfig) -> None:
    run(task_named(config.task.name), config)
