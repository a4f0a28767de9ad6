// What the assertions of layout.rs need: the headers, and Rust's names for C's types.
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/fi_trigger.h>
#include <rdma/providers/fi_log.h>

#include <type_traits>

template <class T> using Ptr = T *;
template <class T> using Out = T **;
using Void = void *;
using Text = char *;
using c_int = int;
using isize = ssize_t;
using usize = size_t;
using u32 = uint32_t;
using u64 = uint64_t;

// A type as Rust declares it: without const, and with u32 for an enum.
template <class T> struct Plain {
    using type = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(u32), u32, T>;
};
template <> struct Plain<void> {
    using type = void;
};
template <class T> struct Plain<T *> {
    using type = typename Plain<std::remove_const_t<T>>::type *;
};
template <class Result, class... Arguments> struct Plain<Result(Arguments...)> {
    using type = typename Plain<Result>::type(typename Plain<Arguments>::type...);
};

template <class Slot, class Declared>
constexpr bool matches = std::is_same_v<typename Plain<Slot>::type, Declared *>;
