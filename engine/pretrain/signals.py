from engine.training.signals import Stopped

__all__ = ["Stopped"]
