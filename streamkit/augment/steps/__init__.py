"""One class for each transform that can be fused. Importing a module registers its steps."""

from streamkit.augment.steps import color, conversion, geometry, holders, policies, structure

__all__ = ["color", "conversion", "geometry", "holders", "policies", "structure"]
