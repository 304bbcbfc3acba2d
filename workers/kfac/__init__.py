"""K-FAC (Martens and Grosse, 2015), with its form for convolutions (Grosse and Martens, 2016).

A layer's block of the Fisher matrix is taken to be the Kronecker product of two small **factors**:
A, the second moment of the layer's inputs, and G, that of the gradients at its outputs. The natural
gradient of its weights is then `inverse(A) @ gradient @ inverse(G)`.
"""
