//! A call of one of PyTorch's ops, as hook/sweep_hook/timing/description.py describes it. Calibrations store these.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Op {
    pub name: String,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    /// The arguments that are integers or flags, or lists of them.
    pub options: BTreeMap<String, Vec<i64>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Tensor {
    /// That of the argument.
    pub name: String,
    #[serde(rename = "type")]
    pub element_type: String,
    pub shape: Vec<usize>,
    /// `None` if it is contiguous.
    pub strides: Option<Vec<usize>>,
    /// `None` on the GPU.
    pub host: Option<HostMemory>,
    /// How many tensors of a list it stands for.
    pub count: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum HostMemory {
    Pageable,
    Pinned,
}

impl Op {
    pub fn input(&self, name: &str) -> Option<&Tensor> {
        self.inputs.iter().find(|tensor| tensor.name == name)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> + Clone {
        self.inputs.iter().chain(&self.outputs)
    }

    pub fn list(&self, option: &str) -> &[i64] {
        self.options.get(option).map_or(&[], Vec::as_slice)
    }

    /// The first number of an option, or 0 if it was not given.
    pub fn number(&self, option: &str) -> i64 {
        self.list(option).first().copied().unwrap_or(0)
    }

    pub fn flag(&self, option: &str) -> bool {
        self.number(option) != 0
    }
}

impl Tensor {
    pub fn element_bytes(&self) -> usize {
        match self.element_type.as_str() {
            "complex128" => 16,
            "float64" | "int64" | "complex64" => 8,
            "float32" | "int32" => 4,
            "bfloat16" | "float16" | "int16" => 2,
            _ => 1,
        }
    }

    pub fn elements(&self) -> f64 {
        self.shape.iter().map(|&length| length as f64).product()
    }

    /// The length of a dimension, which counts from the end if it is negative. It is 1 if there is no such dimension.
    pub fn length(&self, dimension: i64) -> f64 {
        self.index_of(dimension).map_or(1.0, |index| self.shape[index] as f64)
    }

    pub fn index_of(&self, dimension: i64) -> Option<usize> {
        let index = if dimension < 0 { dimension + self.shape.len() as i64 } else { dimension };
        usize::try_from(index).ok().filter(|&index| index < self.shape.len())
    }

    pub fn stride(&self, index: usize) -> usize {
        self.strides.as_ref().map_or_else(|| self.shape[index + 1..].iter().product(), |strides| strides[index])
    }

    /// The dimensions along which its address moves, from the one with the shortest stride on.
    pub fn memory_order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.shape.len()).filter(|&it| self.shape[it] > 1 && self.stride(it) > 0).collect();
        order.sort_by_key(|&index| self.stride(index));
        order
    }

    /// What a kernel reads or writes of it. An expanded dimension counts once.
    pub fn bytes(&self) -> f64 {
        let stored = (0..self.shape.len()).filter(|&it| self.strides.is_none() || self.stride(it) > 0);
        stored.map(|index| self.shape[index] as f64).product::<f64>() * self.element_bytes() as f64
    }

    /// Whether its elements fill one stretch of memory, in any order.
    pub fn is_dense(&self) -> bool {
        let filled = |size: usize, &index: &usize| (self.stride(index) == size).then_some(size * self.shape[index]);
        self.strides.is_none() || self.memory_order().iter().try_fold(1, filled) == Some(self.elements() as usize)
    }

    pub fn is_channels_last(&self) -> bool {
        self.shape.len() >= 3 && self.strides.is_some() && self.memory_order().first() == Some(&1)
    }
}
