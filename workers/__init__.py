"""What computes, inside actors: plain classes that never import Ray."""
