"""The learners of which a voter consists, with one module or package for each."""
