"""The ExLlamaV2 and ExLlamaV3 back ends."""
