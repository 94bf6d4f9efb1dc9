//! Describes one convolution to cuDNN, and chooses the engine that will run it.

use cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t::*, cudnnBackendAttributeType_t::*, cudnnBackendBehaviorNote_t::*,
    cudnnBackendDescriptorType_t::*, cudnnBackendHeurMode_t::*, cudnnBackendNumericalNote_t::*, cudnnDataType_t::*,
};

use super::descriptor::Descriptor;
use crate::Precision;
use crate::error::{Error, Result};
use crate::ops::Wanted;

/// What the input, the weight and the output go by.
pub(super) const OPERAND_IDS: [usize; 3] = [1, 2, 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub wanted: Wanted,
    pub input: [usize; 4],
    pub output: [usize; 4],
    pub stride: usize,
    pub dtype: Precision,
    /// Whether the result is added to what its array holds.
    pub adds: bool,
    /// In bytes: what all the addresses have in common.
    pub alignment: usize,
    pub workspace_bytes: usize,
}

pub(super) struct Plan {
    pub execution: Descriptor,
    pub workspace_bytes: usize,
    /// What the plan was made from, which it may still refer to.
    _sources: Vec<Descriptor>,
}

impl Problem {
    /// The engine that cuDNN expects to be fastest, of those that are exact enough and fit the workspace. `None` if
    /// the batch is better split: a fast engine on each half beats a slow one on all of it.
    pub fn plan(self, handle: sys::cudnnHandle_t) -> Result<Option<Plan>> {
        const ENGINES_LISTED: usize = 64;

        let can_split = self.input[0] > 1;
        if [self.input, self.output].iter().any(|sides| sides.iter().product::<usize>() > i32::MAX as usize) {
            let too_large =
                || Error::SizeLimit(format!("one image of {:?} has more values than cuDNN can index", self.input));
            return if can_split { Ok(None) } else { Err(too_large()) };
        }
        let (graph, mut sources) = self.graph(handle)?;
        for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
            let heuristics = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
                .with_part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph)?
                .with(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &[mode])?
                .finish()?;
            for config in
                heuristics.parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, ENGINES_LISTED)?
            {
                let Some((execution, bytes)) = self.execution(handle, &config)? else { continue };
                if bytes <= self.workspace_bytes {
                    sources.extend([graph, heuristics, config]);
                    return Ok(Some(Plan { execution, workspace_bytes: bytes, _sources: sources }));
                }
                if can_split {
                    return Ok(None);
                }
            }
        }
        Err(Error::Failed(format!("cuDNN has no engine for {self:?}")))
    }

    /// The graph, and the descriptors that it is made of.
    fn graph(self, handle: sys::cudnnHandle_t) -> Result<(Descriptor, Vec<Descriptor>)> {
        let (kind, names) = match self.wanted {
            Wanted::Output => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                ],
            ),
            Wanted::Input => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                ],
            ),
            Wanted::Weight => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                ],
            ),
        };
        let shapes = [self.input, [self.output[3], 3, 3, self.input[3]], self.output];
        let mut parts = shapes
            .into_iter()
            .zip(OPERAND_IDS)
            .map(|(shape, id)| self.tensor(shape, id))
            .collect::<Result<Vec<_>>>()?;
        parts.push(self.convolution()?);
        let [.., alpha, beta] = names;
        let operation = parts
            .iter()
            .zip(names)
            .try_fold(Descriptor::new(kind)?, |operation, (part, name)| operation.with_part(name, part))?;
        let operation = operation
            .with(alpha, CUDNN_TYPE_FLOAT, &[1f32])?
            .with(beta, CUDNN_TYPE_FLOAT, &[f32::from(self.adds)])?
            .finish()?;
        let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .with_part(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operation)?
            .with(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &[handle])?
            .finish()?;
        parts.push(operation);
        Ok((graph, parts))
    }

    fn tensor(self, [batch, height, width, channels]: [usize; 4], id: usize) -> Result<Descriptor> {
        let dtype = match self.dtype {
            Precision::F32 => CUDNN_DATA_FLOAT,
            Precision::F16 => CUDNN_DATA_HALF,
            Precision::Bf16 => CUDNN_DATA_BFLOAT16,
        };
        Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .with(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &[dtype])?
            .with_numbers(CUDNN_ATTR_TENSOR_DIMENSIONS, &[batch, channels, height, width])?
            .with_numbers(CUDNN_ATTR_TENSOR_STRIDES, &[height * width * channels, 1, width * channels, channels])?
            .with_numbers(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id])?
            .with_numbers(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[self.alignment])?
            .finish()
    }

    fn convolution(self) -> Result<Descriptor> {
        let mode = sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
        Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
            .with(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[CUDNN_DATA_FLOAT])?
            .with(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, &[mode])?
            .with_numbers(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[2])?
            .with_numbers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &[1; 2])?
            .with_numbers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &[1; 2])?
            .with_numbers(CUDNN_ATTR_CONVOLUTION_DILATIONS, &[1; 2])?
            .with_numbers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &[self.stride; 2])?
            .finish()
    }

    /// An engine's plan and the workspace that it needs, unless it will not do.
    fn execution(self, handle: sys::cudnnHandle_t, config: &Descriptor) -> Result<Option<(Descriptor, usize)>> {
        for engine in config.parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)? {
            if !self.accepts(&engine)? {
                return Ok(None);
            }
        }
        let execution = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
            .with(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &[handle])?
            .with_part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config)?;
        // The heuristics also list engines that turn out not to take these shapes.
        let Ok(execution) = execution.finish() else { return Ok(None) };
        let mut bytes = [0usize];
        execution.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &mut bytes)?;
        Ok(Some((execution, bytes[0])))
    }

    /// No engine may compile at run time, or round more than a plain sum in f32 does. Tensor cores round f32 to TF32.
    fn accepts(self, engine: &Descriptor) -> Result<bool> {
        let inexact = [
            CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
            CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
            CUDNN_NUMERICAL_NOTE_FFT,
            CUDNN_NUMERICAL_NOTE_WINOGRAD,
        ];
        let mut refused =
            inexact.into_iter().chain((self.dtype == Precision::F32).then_some(CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
        // Read as numbers, since a later cuDNN may have notes that these enums lack.
        let (mut numerical, mut behaviour) = ([0u32; 32], [0u32; 32]);
        let numerical = engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, &mut numerical)?;
        let behaviour = engine.get(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, &mut behaviour)?;
        Ok(!behaviour.contains(&(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32))
            && !refused.any(|note| numerical.contains(&(note as u32))))
    }
}
