"""The built-in models, made of stock layers so that plain Keras loads them."""
