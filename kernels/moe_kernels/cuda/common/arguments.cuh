// What the checks of a kernel's arguments need. jit/arguments.py generates those, and they follow each program.
#pragma once
#include "common/base.cuh"

#define OFFSET_OF(Struct, field) __INTADDR__(&static_cast<Struct*>(nullptr)->field)

template <class Params> Params parameter_of(void (*kernel)(Params));

template <class T> struct ElementOf { using Is = T; };
template <class T, int N> struct ElementOf<T[N]> { using Is = T; };
template <class T> using Element = typename ElementOf<T>::Is;

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

template <class T> constexpr bool kIsInteger = kSame<T, int> || kSame<T, i64> || kSame<T, u64>;
template <class T> constexpr bool kIsPointer = false;
template <class T> constexpr bool kIsPointer<T*> = true;
template <class T> constexpr bool kIsByteView = kSame<T, View<u8>> || kSame<T, View<const u8>>;
template <class T> constexpr bool kIsElementView = false;
template <class T> constexpr bool kIsElementView<View<T>> = !kIsByteView<View<T>>;
