//! XNet2d: a U-shaped segmentation net. Each encoder block sums a local, a wavelet and a state-space branch; each
//! decoder stage guides its skip and refines frequencies. `bench/xnet2d.py` is its definition.

mod block;
mod config;
mod conv_bn_act;
mod decoder;
mod state_space;

use std::rc::Rc;

use sweep_engine::ops::{Linear, checkpoint, resize};
use sweep_engine::{Result, Scope, Tensor};

use block::Block;
pub use config::XNet2dConfig;
use conv_bn_act::ConvBnAct;
use decoder::DecoderStage;

pub(crate) struct XNet2d {
    stem: ConvBnAct,
    encoder: Vec<(ConvBnAct, Vec<Rc<Block>>)>,
    bottleneck: Vec<Rc<Block>>,
    decoder: Vec<DecoderStage>,
    head: ConvBnAct,
    classify: Linear,
}

impl XNet2d {
    pub fn new(scope: &Scope, config: &XNet2dConfig) -> Self {
        let stem = ConvBnAct::dense(&scope.sub("stem"), config.in_channels, config.stem_channels, 2);
        let (mut encoder, mut decoder, mut width) = (Vec::new(), Vec::new(), config.stem_channels);
        for (stage, (&channels, &depth)) in config.encoder_channels.iter().zip(&config.encoder_depths).enumerate() {
            let scope = scope.sub("encoder").sub(stage);
            let entry = ConvBnAct::dense(&scope.sub(0), width, channels, if stage == 0 { 1 } else { 2 });
            let block =
                |index| Rc::new(Block::new(&scope.sub(index), channels, config, config.has_global_branch(stage)));
            encoder.push((entry, (1..=depth).map(block).collect()));
            width = channels;
        }
        let block = |index| Rc::new(Block::new(&scope.sub("bottleneck").sub(index), width, config, true));
        let bottleneck = (0..config.bottleneck_depth).map(block).collect();
        let skips = config.encoder_channels.iter().rev().skip(1);
        for (stage, (&skip, &channels)) in skips.zip(&config.decoder_channels).enumerate() {
            decoder.push(DecoderStage::new(&scope.sub("decoder").sub(stage), width, skip, channels, config));
            width = channels;
        }
        let head_width = config.out_channels.unwrap_or(width);
        let head = ConvBnAct::dense(&scope.sub("head"), width, head_width, 1);
        let classify = Linear::biased_conv1x1(&scope.sub("classify"), head_width, config.num_classes);
        Self { stem, encoder, bottleneck, decoder, head, classify }
    }

    /// The logits, at the image's size.
    pub fn forward(&self, image: &Tensor) -> Result<Tensor> {
        let (mut x, mut skips) = (self.stem.forward(image.clone(), None)?, Vec::new());
        for (stage, (entry, blocks)) in self.encoder.iter().enumerate() {
            if stage > 0 {
                skips.push(x.clone());
            }
            x = run_blocks(blocks, entry.forward(x, None)?)?;
        }
        x = run_blocks(&self.bottleneck, x)?;
        for (stage, skip) in self.decoder.iter().zip(skips.into_iter().rev()) {
            x = stage.forward(x, skip)?;
        }
        let logits = self.classify.forward(&self.head.forward(x, None)?, None)?;
        resize(logits, image.size())
    }
}

fn run_blocks(blocks: &[Rc<Block>], x: Tensor) -> Result<Tensor> {
    blocks.iter().cloned().try_fold(x, |x, block| checkpoint(x, move |x| block.forward(x)))
}
