"""A channel's arena: the events that its router stores, the choice of pairs, and the ratings."""
