"""The Train tab, and the parts of it that the Extract tab's Teach panel reuses."""
