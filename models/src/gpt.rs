//! A stack of nanoGPT's blocks, trained to turn one sequence of embeddings into another. `bench/gpt.py` is its
//! definition.

use std::rc::Rc;

use serde::{Deserialize, Serialize};
use sweep_engine::ops::{
    LayerNorm, Linear, MAX_LAYER_NORM_WIDTH, causal_attention, checkpoint, gelu, mean_squared_error,
};
use sweep_engine::{Error, Input, InvalidSetting, Model, Prediction, Result, Scope, Tensor, Values, Workload};

const MAX_LENGTH: usize = 1 << 17;
const MAX_DEPTH: usize = 256;

/// Transformer blocks as GPT-2 has them, without its embedding tables and its head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpt {
    /// The channels of an embedding.
    pub width: usize,
    /// The heads of attention, which share the width evenly.
    pub heads: usize,
    /// The positions in a sample.
    pub length: usize,
    /// The number of blocks.
    pub depth: usize,
}

impl Default for Gpt {
    fn default() -> Self {
        Self { width: 768, heads: 12, length: 1024, depth: 1 }
    }
}

impl Workload for Gpt {
    fn inputs(&self) -> Vec<Input> {
        ["embeddings", "target"].map(|name| Input::new(name, &[self.length, self.width], Values::Real)).into()
    }

    fn build(&self, scope: &Scope) -> Result<Box<dyn Model>> {
        let block = |index| Rc::new(Block::new(&scope.sub("h").sub(index), self.width, self.heads));
        Ok(Box::new(Blocks((0..self.depth).map(block).collect())))
    }

    fn check(&self) -> Result<(), InvalidSetting> {
        let Self { width, heads, length, depth } = *self;
        for (field, value, most) in [
            ("width", width, MAX_LAYER_NORM_WIDTH),
            ("heads", heads, MAX_LAYER_NORM_WIDTH),
            ("length", length, MAX_LENGTH),
            ("depth", depth, MAX_DEPTH),
        ] {
            if !(1..=most).contains(&value) {
                return Err(InvalidSetting { field, problem: format!("is {value}; it must be from 1 to {most}") });
            }
        }
        if !width.is_multiple_of(heads) {
            let nearest = (1..=width).filter(|&count| width.is_multiple_of(count)).min_by_key(|n| n.abs_diff(heads));
            let problem =
                format!("is {heads}, which does not divide the width of {width}; {} does", nearest.unwrap_or(1));
            return Err(InvalidSetting { field: "heads", problem });
        }
        Ok(())
    }
}

struct Blocks(Vec<Rc<Block>>);

impl Model for Blocks {
    fn forward(&self, inputs: &[Tensor]) -> Result<Prediction> {
        let [embeddings, target] = inputs else {
            return Err(Error::Failed("gpt takes embeddings and a target".into()));
        };
        let mut x = embeddings.clone().into_trial_precision()?;
        for block in &self.0 {
            let block = Rc::clone(block);
            x = checkpoint(x, move |x| block.forward(x))?;
        }
        Ok(Prediction::new(mean_squared_error(&x, target)?).with_output("hidden", x))
    }
}

struct Block {
    ln_1: LayerNorm,
    c_attn: Linear,
    heads: usize,
    attn_proj: Linear,
    ln_2: LayerNorm,
    c_fc: Linear,
    mlp_proj: Linear,
}

impl Block {
    fn new(scope: &Scope, width: usize, heads: usize) -> Self {
        let (attn, mlp) = (scope.sub("attn"), scope.sub("mlp"));
        Self {
            ln_1: LayerNorm::new(&scope.sub("ln_1"), width),
            c_attn: Linear::biased(&attn.sub("c_attn"), width, 3 * width),
            heads,
            attn_proj: Linear::biased(&attn.sub("c_proj"), width, width),
            ln_2: LayerNorm::new(&scope.sub("ln_2"), width),
            c_fc: Linear::biased(&mlp.sub("c_fc"), width, 4 * width),
            mlp_proj: Linear::biased(&mlp.sub("c_proj"), 4 * width, width),
        }
    }

    fn forward(&self, x: Tensor) -> Result<Tensor> {
        let x = self.attn_proj.forward(&self.attend(&x)?, Some(x))?;
        self.mlp_proj.forward(&self.expand(&x)?, Some(x))
    }

    fn attend(&self, x: &Tensor) -> Result<Tensor> {
        let qkv = self.c_attn.forward(&self.ln_1.forward(x, None)?, None)?;
        causal_attention(&qkv, self.heads)
    }

    fn expand(&self, x: &Tensor) -> Result<Tensor> {
        let expanded = self.c_fc.forward(&self.ln_2.forward(x, None)?, None)?;
        gelu(&expanded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_setting_is_refused_by_its_field() {
        let fault = |width, heads, length, depth| {
            Gpt { width, heads, length, depth }.check().err().map(|bad| format!("{} {}", bad.field, bad.problem))
        };
        assert_eq!(fault(1, 1, 1, 1), None);
        assert_eq!(fault(4096, 32, MAX_LENGTH, MAX_DEPTH), None);
        for (found, expected) in [
            (fault(0, 12, 1024, 1), "width is 0; it must be from 1 to 4096"),
            (fault(4104, 12, 1024, 1), "width is 4104; it must be from 1 to 4096"),
            (fault(768, 0, 1024, 1), "heads is 0; it must be from 1 to 4096"),
            (fault(768, 13, 1024, 1), "heads is 13, which does not divide the width of 768; 12 does"),
            (fault(768, 12, 0, 1), "length is 0; it must be from 1 to 131072"),
            (fault(768, 12, MAX_LENGTH + 1, 1), "length is 131073; it must be from 1 to 131072"),
            (fault(768, 12, 1024, 0), "depth is 0; it must be from 1 to 256"),
            (fault(768, 12, 1024, 257), "depth is 257; it must be from 1 to 256"),
        ] {
            assert_eq!(found.as_deref(), Some(expected));
        }
    }
}
