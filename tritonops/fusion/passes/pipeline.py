"""The fusion pass. Graphs from `optimize`, from torch.compile and from ONNX all come through here.

Each step is a function of the graph that leaves it right and able to run, and that reads its `Effects` anew.
"""

from __future__ import annotations

from torch import fx

from tritonops.fusion.passes.addends import separate_gradients
from tritonops.fusion.passes.backward import chain_gradients, keep_lines_channels_last, note_results_reached
from tritonops.fusion.passes.blocks import activate_norms, grow_blocks, share_casts, start_blocks
from tritonops.fusion.passes.chains import fuse_chains
from tritonops.fusion.passes.deferring import finish_for_other_users
from tritonops.fusion.passes.delegation import delegate_plain_layers
from tritonops.fusion.passes.dense import hand_on_normalized_values, share_statistics
from tritonops.fusion.passes.epilogues import fuse_epilogues, share_epilogues
from tritonops.fusion.passes.examples import Memories
from tritonops.fusion.passes.exposure import copy_writable_tensors, writable_memories
from tritonops.fusion.passes.gating import fuse_glus, scale_inputs
from tritonops.fusion.passes.joins import assign_slices, nest_cats, read_before_restoring, write_into_slices
from tritonops.fusion.passes.layout import drop_contiguous_calls, keep_channels_last
from tritonops.fusion.passes.normal_form import (
    drop_idle_calls,
    drop_idle_reshapes,
    note_what_is_left,
    part_allocations,
    remove_writes,
    respell_power_iterations,
    swap_functions,
)
from tritonops.fusion.passes.norms import measure_in_convolutions, skip_autocast_of_norms
from tritonops.fusion.passes.padding import fold_pads
from tritonops.fusion.passes.pointwise import convolve_before_permutations
from tritonops.fusion.passes.pooled_norms import normalize_in_pools
from tritonops.fusion.passes.resizing import fuse_interpolations
from tritonops.fusion.passes.scaling import fuse_scales
from tritonops.fusion.passes.shuffles import activate_before_shuffles, fuse_shuffles
from tritonops.fusion.passes.spelled_out import name_activations
from tritonops.fusion.passes.squeeze_excite import fuse_squeeze_excites, share_squeeze_excites
from tritonops.fusion.passes.stacking import stack_pointwise_blocks
from tritonops.fusion.passes.upsampling import convolve_without_upsampling


def fuse_graph(graph: fx.Graph, inference: bool) -> None:
    """Rewrite `graph` in place. It stays right with and without gradients; `inference` says which to favour."""
    writable = writable_memories(graph)  # of PyTorch's own graph, so before anything changes
    _normalize(graph)
    _form_blocks(graph)
    _protect_the_caller(graph, writable)
    _fuse_elementwise_work(graph, writable)
    _choose_layouts(graph)
    _link_neighbours(graph, writable, inference)
    _choose_calls(graph)


def _normalize(graph: fx.Graph) -> None:
    """Bring every source's graph to one form, so that each pattern has one spelling."""
    drop_idle_calls(graph)
    part_allocations(graph)
    swap_functions(graph)
    respell_power_iterations(graph)
    remove_writes(graph)
    drop_idle_reshapes(graph)  # whose users no longer write


def _form_blocks(graph: fx.Graph) -> None:
    """Make a block of each product and batch norm, and grow it by the named steps around it."""
    start_blocks(graph)
    # A block takes in one call at a time, and only a bare product takes a scale.
    name_activations(graph)
    activate_before_shuffles(graph)
    fuse_scales(graph)
    share_casts(graph)  # of the values that `fuse_scales` has left wide
    fold_pads(graph)
    fuse_interpolations(graph)
    grow_blocks(graph)
    convolve_before_permutations(graph)
    grow_blocks(graph)  # by the additions that those permutations hid
    activate_norms(graph)
    # These ask what a whole block reads.
    convolve_without_upsampling(graph)
    nest_cats(graph)  # those that the upsampling has not taken apart
    drop_contiguous_calls(graph)


def _protect_the_caller(graph: fx.Graph, writable: Memories) -> None:
    """Add the copies that keep fusion from showing. They go by whole blocks, and by elementwise steps one by one."""
    copy_writable_tensors(graph, writable)
    separate_gradients(graph)


def _fuse_elementwise_work(graph: fx.Graph, writable: Memories) -> None:
    """Give each elementwise step to a kernel. The narrowest pattern comes first, since a chain would take them all."""
    fuse_squeeze_excites(graph, writable)
    note_results_reached(graph)
    fuse_epilogues(graph)
    scale_inputs(graph)
    fuse_chains(graph)
    note_what_is_left(graph)


def _choose_layouts(graph: fx.Graph) -> None:
    """Decide how and where each value lies, now that it is known which values are stored, and who reads them."""
    keep_channels_last(graph)
    read_before_restoring(graph)
    assign_slices(graph)


def _link_neighbours(graph: fx.Graph, writable: Memories, inference: bool) -> None:
    """Let calls do part of each other's work, as `deferring.py` allows. From here on, a value need not be a tensor."""
    # These want blocks without flags, and with all their users.
    if inference:
        stack_pointwise_blocks(graph)
    else:
        normalize_in_pools(graph)
    share_statistics(graph, writable)
    skip_autocast_of_norms(graph)
    keep_lines_channels_last(graph)
    chain_gradients(graph)
    # These add to the links that it has made.
    hand_on_normalized_values(graph)
    share_epilogues(graph)
    share_squeeze_excites(graph)
    measure_in_convolutions(graph)


def _choose_calls(graph: fx.Graph) -> None:
    """Replace some blocks with other calls. No step knows those as blocks, so this comes last."""
    fuse_glus(graph)
    fuse_shuffles(graph)
    delegate_plain_layers(graph)  # those that still have nothing to fuse
    finish_for_other_users(graph)
    write_into_slices(graph)  # which wraps any of these calls
