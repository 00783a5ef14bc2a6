"""JSON Schema. llguidance enforces what it can with token masks, and the finished text is validated for the rest.

`canonical` translates every draft into one, and `typos` warns of misspelled keywords. `branches` expands the logic
keywords, and `rewrite` turns each branch into plain schemas that llguidance accepts, with the help of `scalars` and
`containers`. `program` writes those as llguidance's grammar.
"""
