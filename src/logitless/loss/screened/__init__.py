"""The screened engine: an int8 pass finds the logits that matter, and only those get 16 bits.

Forward (`engine`) sums the faint tail from int8 logits and the rest exactly. It leaves two
tables of probability norms. Backward (`lists`, `gradients`) draws from them, with probability in
proportion to the norm, the entries that each tile of tokens sums over and the tokens that each block of
entries sums over. Both gradients are unbiased, and their variance is known, so it can be held to a budget.

Rows are named by index vectors padded to whole tiles, in which a negative index is no row.
"""
