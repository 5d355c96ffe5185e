// An epilogue that accumulates its tile into global memory with a TMA reduce-add. CUTLASS's own way
// to accumulate loads the old values through shared memory, which costs the main loop a pipeline
// stage and stalls the tile on the load. Each element still receives exactly one addition, so
// results are deterministic.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_epilogue.hpp>

namespace weft::grouped {

/// A variant of CuTe's SM90_TMA_REDUCE_ADD that can switch its tensor map from one expert to the
/// next, which the original cannot.
struct AddingStore : cute::SM90_TMA_REDUCE_ADD {};
struct BoundAddingStore : cute::SM90_TMA_REDUCE_ADD {};

template <class Epilogue>
struct WithAddingStore;

template <class... Parts>
struct WithAddingStore<cutlass::epilogue::collective::CollectiveEpilogue<Parts...>> {
  static_assert((std::is_same_v<Parts, cute::SM90_TMA_STORE> + ...) == 1);
  using Type = cutlass::epilogue::collective::CollectiveEpilogue<
      std::conditional_t<std::is_same_v<Parts, cute::SM90_TMA_STORE>, AddingStore, Parts>...>;
};

}  // namespace weft::grouped

namespace cute {

template <class Bits>
struct Copy_Traits<weft::grouped::BoundAddingStore, Bits> {
  using ThrID = Layout<_1>;
  using SrcLayout = Layout<Shape<_1, Bits>>;
  using DstLayout = SrcLayout;
  using RefLayout = SrcLayout;

  const TmaDescriptor* tensor_map;

  template <class From, class FromLayout, class To, class ToLayout>
  CUTE_HOST_DEVICE friend constexpr void copy_unpack(const Copy_Traits& traits,
                                                     const Tensor<From, FromLayout>& from,
                                                     Tensor<To, ToLayout>& to) {
    const void* map = traits.tensor_map;
    const void* tile = raw_pointer_cast(from.data());
    auto corner = to.data().coord_;
    detail::explode_tuple(detail::CallCOPY<SM90_TMA_REDUCE_ADD>{}, make_tuple(map, tile),
                          seq<0, 1>{}, corner, tuple_seq<decltype(corner)>{});
  }
};

template <class Bits, class Aux>
struct Copy_Traits<weft::grouped::AddingStore, Bits, Aux>
    : Copy_Traits<SM90_TMA_REDUCE_ADD, Bits, Aux> {
  CUTE_HOST_DEVICE constexpr Copy_Traits<weft::grouped::BoundAddingStore, Bits> with(
      const TmaDescriptor* tensor_map) const {
    return {tensor_map};
  }
};

}  // namespace cute
