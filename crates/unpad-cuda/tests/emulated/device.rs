//! Streams, contexts and memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use unpad::ndarray::{Array, array};
use unpad::{Cell, EmbeddingOptions, ErrorKind, Layout, Padding, Stack, Weights};
use unpad_cuda::{DType, Gpu, Rnn, Tensor};

use crate::emulator::{self, SMALL, gpu};
use crate::refused;

/// Calls everything that queues work.
fn work(gpu: &Gpu) {
    let layout = Layout::time_first(2, &[1, 2]).unwrap();
    let (indices, mut table) =
        (gpu.upload(&array![[0, 1], [1, 0]]).unwrap(), gpu.upload(&array![[3f32], [4.0]]).unwrap());
    let input = gpu.embedding_in_place(&indices, &mut table, EmbeddingOptions::default().max_norm(1.0)).unwrap();
    let input = gpu.reverse_sequence(&input, layout.lengths(), 0, 1).unwrap();
    let weights = Weights::new(Cell::gru(), Array::<f32, _>::ones((3, 1)), Array::ones((3, 1)));
    let rnn = Rnn::new(gpu, &Stack::new(vec![weights]).unwrap(), DType::F32).unwrap();
    let (output, _) = rnn.run(gpu, &input, &layout, None).unwrap();
    let packed = gpu.rearrange(&output, &layout, &layout.to_packed(false).unwrap(), Padding::Right(0f32)).unwrap();
    assert!(gpu.download::<f32>(&packed).unwrap().iter().all(|&value| value > 0.2));
    gpu.synchronize().unwrap();
}

#[test]
fn all_work_goes_to_the_given_stream_and_the_context_is_restored() {
    // SAFETY: to the emulator, any number is a stream.
    let gpu = unsafe { gpu().with_stream(0x5000) };
    refused(gpu.synchronize(), ErrorKind::Device, "CUDA_ERROR_INVALID_HANDLE");
    emulator::expect_stream(0x5000, false);
    work(&gpu);
    assert_eq!(emulator::contexts_entered(), 0);
}

#[test]
fn memory_comes_from_the_given_allocator_and_goes_back() {
    let (driver, calls, alive) = (gpu(), Arc::new(AtomicUsize::new(0)), Arc::new(()));
    let (counter, token) = (calls.clone(), Arc::downgrade(&alive));
    let allocate = move |shape: &[usize], dtype: DType| {
        counter.fetch_add(1, Ordering::Relaxed);
        let bytes = driver.upload(&vec![0xffu8; shape.iter().product::<usize>() * dtype.size()])?;
        // SAFETY: it keeps that many bytes.
        unsafe { Tensor::from_raw(SMALL.ordinal(), bytes.address(), dtype, shape.to_vec(), (bytes, token.upgrade())) }
    };
    // SAFETY: each tensor is a new allocation of the driver's.
    let [for_all, for_scratch] =
        unsafe { [gpu().with_allocator(allocate.clone()), gpu().with_scratch_allocator(allocate)] };
    let [all, scratch] = [for_all, for_scratch].map(|gpu| {
        work(&gpu);
        calls.swap(0, Ordering::Relaxed)
    });
    assert!(all > 10 && (1..all).contains(&scratch) && Arc::strong_count(&alive) == 1);
}

#[test]
fn what_the_device_cannot_do_is_a_typed_error() {
    let gpu = gpu();
    refused(Gpu::new(99), ErrorKind::Device, "device 99 was asked for, but CUDA sees");
    let (input, ragged) = (gpu.upload(&[1f32]).unwrap(), Layout::concatenated(&[1]).unwrap());
    for steps in [1 << 40, usize::MAX] {
        let padded = ragged.to_padded(false, Some(steps)).unwrap();
        refused(gpu.rearrange(&input, &ragged, &padded, Padding::Right(0f32)), ErrorKind::OutOfMemory, "");
    }
    refused(gpu.download::<i32>(&input), ErrorKind::Argument, "is float32, but must be int32");
    // SAFETY: it is empty.
    let elsewhere = unsafe { Tensor::from_raw(99, 0, DType::F32, vec![0, 0], ()) }.unwrap();
    refused(gpu.reverse_sequence(&elsewhere, &[0; 0], 0, 1), ErrorKind::Argument, "is on device 99");
    emulator::expect_stream(0, true);
    refused(gpu.rearrange(&input, &ragged, &ragged, Padding::Right(0f32)), ErrorKind::Unsupported, "CUDA graph");
}
