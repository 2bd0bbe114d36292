"""Records what a function launches, and from then on repeats that without the host's work. Internal.

From first to last:

    trace                                   runs the host's side of some work, and launches nothing
    tape, merging                           a trace as a straight line of steps, and then as a Python function
    signatures                              what a tape depends on
    freezing                                keeps what a tape computes from weights alone
    cuda_graphs, stream_capture, streams    a tape as a CUDA graph
    recording, template                     the tapes of a forward and its backward, as one node of autograd's graph
    stage                                   a function, with a recording for each signature
"""
