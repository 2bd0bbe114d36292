"""The fusion pass. Graphs from `optimize`, from torch.compile and from ONNX all come through here."""

from __future__ import annotations

from torch import fx

from tritonops.fusion.graph.effects import Effects
from tritonops.fusion.passes.addends import separate_gradients
from tritonops.fusion.passes.backward import (
    chain_gradients,
    note_results_reached,
)
from tritonops.fusion.passes.blocks import activate_norms, grow_blocks, share_casts, start_blocks
from tritonops.fusion.passes.chains import fuse_chains
from tritonops.fusion.passes.delegation import delegate_plain_layers
from tritonops.fusion.passes.dense import hand_on_normalized_values, share_statistics
from tritonops.fusion.passes.epilogues import fuse_epilogues, share_epilogues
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
    writable = writable_memories(graph)
    drop_idle_calls(graph)
    part_allocations(graph)
    swap_functions(graph)
    remove_writes(graph)
    drop_idle_reshapes(graph)
    start_blocks(graph)
    name_activations(graph, Effects(graph))
    activate_before_shuffles(graph)
    fuse_scales(graph)
    share_casts(graph, Effects(graph))

    effects = Effects(graph)
    fold_pads(graph, effects)
    fuse_interpolations(graph, effects)
    grow_blocks(graph, effects)
    convolve_before_permutations(graph, effects)
    effects = Effects(graph)
    grow_blocks(graph, effects)
    activate_norms(graph, effects)
    if convolve_without_upsampling(graph, effects):
        effects = Effects(graph)
    nest_cats(graph, effects)
    drop_contiguous_calls(graph, effects)
    if writable:
        copy_writable_tensors(graph, writable)
    separate_gradients(graph)
    fuse_squeeze_excites(graph, writable)
    note_results_reached(graph)
    effects = Effects(graph)
    fuse_epilogues(graph, effects)
    if scale_inputs(graph, effects):
        effects = Effects(graph)
    fuse_chains(graph, effects)
    note_what_is_left(graph)

    keep_channels_last(graph, effects)
    read_before_restoring(graph)
    assign_slices(graph, Effects(graph))
    if inference:
        stack_pointwise_blocks(graph)
    else:
        normalize_in_pools(graph)
    share_statistics(graph, writable)
    skip_autocast_of_norms(graph)
    chain_gradients(graph, Effects(graph))
    hand_on_normalized_values(graph)
    share_epilogues(graph)
    effects = Effects(graph)
    share_squeeze_excites(graph, effects)
    measure_in_convolutions(graph, effects)
    fuse_glus(graph, effects)
    fuse_shuffles(graph)
    delegate_plain_layers(graph)
    write_into_slices(graph)
