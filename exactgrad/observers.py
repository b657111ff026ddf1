"""The tape's hook, through which digests, recording and teaching observe a run."""

from exactgrad.tape import Label, Observer, current_module, inside_module, observe, observers

__all__ = ["Label", "Observer", "current_module", "inside_module", "observe", "observers"]
