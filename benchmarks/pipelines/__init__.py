"""Image pipelines of many stages, on which the search for structure is measured."""
