"""Keras's variables."""

from samerun.adapters.registry import ancestry
from samerun.core.protocols import ArrayAdapter


class KerasVariables(ArrayAdapter):
    is_tensor = True

    def recognises(self, cls: type) -> bool:
        return not ancestry(cls).isdisjoint({"keras.Variable", "keras.KerasVariable"})


ADAPTERS = [KerasVariables()]
