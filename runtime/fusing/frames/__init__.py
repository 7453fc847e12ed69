"""The part of a plan that works on pictures and clips: convolutions, and the passes between them.

    geometry.py     what a trace knows of a convolution
    results.py      the shapes and strides that a trace gives the results of operations on frames
    nodes.py        what upsampling, padding, norms over channels and convolutions mean in a graph
    sources.py      the formula for some frames, and how a kernel addresses each of its operands
    steps.py        a pass of its own, and a group norm's statistics
    convolution.py  a convolution, in strips that a pass fills

A convolution's result has its channels last, and torch's rules hand that on to what is made from it.
"""
