"""Constraints: grammars, regexes and JSON Schemas. This package knows no model and imports no torch.

`compiler` reads a constraint into the IR (`readers`, `schema`) and lowers it to an llguidance program (`lowering`).
`matcher` runs that program to compute token masks. The server reaches all of it through `service`, in sandboxes.
"""
