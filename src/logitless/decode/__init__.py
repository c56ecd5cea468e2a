"""The graph step and the generation loop."""
