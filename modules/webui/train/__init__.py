"""The Train tab, and the parts of it that the Extract tab shows for teaching a job."""
