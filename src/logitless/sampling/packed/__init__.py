"""The Triton path of a packed head: code it, screen it, and rescore what could matter."""
