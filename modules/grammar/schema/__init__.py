"""JSON Schema. llguidance enforces what it can with token masks, and the finished text is validated for the rest.

`wrappers` finds the schema in what was pasted. `canonical` translates every draft into one, with the help of
`references` and `typos`. `branches` expands the logic keywords, and `rewrite` turns each branch into plain schemas that
llguidance accepts, with the help of `scalars` and `containers`.
"""
