"""Blurring: slight noise on the fractions that sites add to an open sum.

A fraction of a site's counts, given to many digits, is a fingerprint of its table. A variance of
6.129032258 is 190/31, which few tables give, and the sum of a few such fractions can identify all
of them. So each site moves its fractions by too little to matter to the test, but enough to spoil
the digits. This is not differential privacy: it makes the search harder, and guarantees nothing.

Fresh noise would average out over repeated runs. So a site derives its noise from a secret of its
own and from its counts, and the same counts always get the same noise.

**Each draw is used for one term, at one size.** If x + u and x + 2u were both opened, twice the
first less the second would be x. So a term's size follows from its stratum's counts alone, and not
from the plan: neither from the number of sites or strata, nor from empty levels, nor from the order
of the levels. Where the plan must choose a size, as with a resolution, each size has its own draw.
Sizes are at least a factor of two apart, so averaging them all gains little over the finest.

This must also hold between versions of this software. **Never change the order, the number or the
size of the draws**, here or in a summand. A new size needs a new `BlurredTerm`, and gives an
analyst one more value to average. `tests/releases/test_stored_plans.py` pins the draws.
"""
