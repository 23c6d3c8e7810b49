"""The loops of a plane on a GPU.

`tasks` gives each block a `panel` of rows, and `sweep` takes it through the tiles that `bounds`
leaves. For each tile `operands` fills shared memory, `contractions` multiplies, and `maps` does
what lies between the products and the sums, with the `approximations` that half results allow.
`results` then writes the rows.
"""
