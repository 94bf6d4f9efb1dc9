//! Decides whether XNet2d may be assumed for a config that has no `model.name`.
//!
//! XNet2d is assumed if the config sets a key that only XNet2d has, or says nothing of any model beyond XNet2d's keys.
//! No list of other networks could be complete, so this module knows only the words in which any network is described.
//! A wrong refusal costs the user one `--set`, and a wrong answer costs them a job, so a doubtful config is refused.

use super::aliases::{Aliases, Meaning, Section};
use super::error::{ConfigError, Result, excerpt};
use super::interpolate::{Interpolator, NodeWithPath};
use super::names::{has_word, is_about_evaluation, is_among, is_disabled, is_harmless, normalize, words};
use super::overridden::OverriddenConfig;
use super::reader::Reader;
use super::tree::{Node, child_path, dotted};
use super::workload::WorkloadKeys;
use super::{typos, values};

/// Many networks have these keys of XNet2d too, so they do not show which network a config is for.
const SHARED_KEYS: &str = "encoder_channels decoder_channels stem_channels encoder_depths bottleneck_depth \
    ssm_d_state d_state forward_type wavelet";
/// A key with one of these words is about a network, a part of one, or the size of a part.
const MODEL_WORDS: &str = "model models module net nets network arch architecture architectures backbone encoder \
    decoder neck trunk segmentor generator discriminator transformer head heads layer layers block blocks depths \
    widths filters feature features units hidden embed embd embedding vocab mlp attention conv kernel dilation \
    dilations";
/// A key with one of these words is about the data, the training or the run's records, and so is every key under it.
const OTHER_SUBJECTS: &str = "data dataset datasets datamodule dataloader loader loaders transform transforms aug \
    augment augmentation augmentations pipeline preprocessing postprocessing blur loss losses criterion optimizer \
    optim scheduler lr decay freeze ema log logs logger logging wandb mlflow hydra path paths dir dirs folder root \
    save saver load resume output checkpoint checkpoints ckpt callback callbacks export deploy cluster slurm cuda seed \
    version metric metrics summary notes tags dropout drop";
/// A key in a model's section that has one of these words would suit any model.
const NEUTRAL_WORDS: &str = "pretrained pretrain weights weight checkpoint ckpt resume load save path dir init seed \
    device dropout drop sync bn version description comment notes out";
const NAME_WORDS: &str = "name type target class kind variant method algorithm teacher student";
const INPUT_WORDS: &str = "patch roi crop image img input spatial target volume";
const WEIGHT_FILES: [&str; 7] = [".pt", ".pth", ".ckpt", ".pkl", ".bin", ".onnx", ".safetensors"];
/// A number that is no larger than this is taken for the channels of an image.
const MOST_CHANNELS: usize = 4;

/// What to type for a network that sweep does not have. `class` is its path, if the config gives that.
pub(super) fn advice(file: Option<&str>, class: Option<&str>, built_in: &str) -> String {
    let quoted = |word: &str| shlex::try_quote(word).map_or_else(|_| "...".into(), String::from);
    let config = file.map(|file| format!(" --config {}", quoted(file))).unwrap_or_default();
    let class = class.map_or_else(|| "MODULE:CALLABLE".into(), quoted);
    format!(
        "For your own PyTorch model, run `sweep{config} --model {class}`, or `sweep exec` with your script. \
         To get sweep's {built_in} all the same, add --set model.name={built_in}"
    )
}

/// Whether `--model` could import this name.
pub(super) fn is_class_path(name: &str) -> bool {
    let is_identifier = |part: &str| {
        part.starts_with(|letter: char| letter.is_alphabetic() || letter == '_')
            && part.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
    };
    name.contains('.') && name.split('.').all(is_identifier) && excerpt(name) == name
}

/// Refuses a config that seems to be for another network than `assumed`, which is XNet2d.
pub(super) fn refuse(
    config: &OverriddenConfig,
    reader: &Reader,
    aliases: &Aliases,
    assumed: &WorkloadKeys,
) -> Result<()> {
    let OverriddenConfig { file: in_file, merged: config, .. } = config;
    // `out_channels` usually means the number of classes, which every network has.
    let is_model_key = |key: &str| key.starts_with("model.") && key != "model.out_channels" && assumed.reads(key);
    let is_set_in_file = |node: &Node| !values::is_unset(node) && !node.origin.is_command_line();
    let set_keys = reader.occurrences.iter().filter(|found| is_model_key(found.key) && is_set_in_file(&found.node));
    let set_names: Vec<_> = set_keys.filter_map(|found| found.path.last()).collect();
    if set_names.iter().any(|name| !is_among(name, SHARED_KEYS)) {
        return Ok(());
    }
    let (assumed, sets_shared_key) = (assumed.name(), !set_names.is_empty());
    let sets = |key| set_names.iter().any(|name| is_among(name, key));
    let sets_stages = sets("encoder_channels") && sets("encoder_depths");
    let interpolator = Interpolator::new(config.clone());
    let mut search = Search { in_file, interpolator, aliases, assumed, sets_shared_key, sets_stages };
    let mention = search.model_under(config, &[], false).map(|found| (found, "describes a model"));
    let mention = mention.or_else(|| Some((search.volume_under(config, &[])?, "is for 3D volumes")));
    let Some(((node, path), meaning)) = mention else { return Ok(()) };
    let (path, advice) = (excerpt(&dotted(&path)), advice(Some(&reader.file), None, assumed));
    let problem = format!("{path} {meaning}, and nothing shows that this config is for {assumed}. {advice}");
    Err(ConfigError::at(&node.origin, problem))
}

struct Search<'a> {
    in_file: &'a Node,
    interpolator: Interpolator,
    aliases: &'a Aliases,
    assumed: &'a str,
    /// Beside one of the [`SHARED_KEYS`], an unknown key in the model's section counts only if its words are a model's.
    sets_shared_key: bool,
    /// Few other networks have both `encoder_channels` and `encoder_depths`, so beside the two only a name counts.
    sets_stages: bool,
}

impl Search<'_> {
    /// The first key under `section` that says something of a model which XNet2d's keys do not say.
    fn model_under(&mut self, section: &Node, path: &[String], is_in_model: bool) -> Option<NodeWithPath> {
        let aliases = self.aliases;
        let meaning = |name: &str| aliases.meaning(Section::Model, last_part(name));
        let is_model_section = |name: &str| meaning(name) == Some(Meaning::Subsection(Section::Model));
        let is_training_module =
            is_in_model && entries(section).any(|(name, node)| aliases.holds_network(last_part(&name), node));
        entries(section).find_map(|(name, node)| {
            let is_name_key = meaning(&name) == Some(Meaning::Key("model.name")) && !is_training_module;
            let is_known = match meaning(&name) {
                // A misspelt key gets a message of its own later.
                None => typos::intended_key(aliases, Section::Model, &name).is_some() && node.as_map().is_none(),
                Some(known) => !(is_name_key || is_model_section(&name) || known == Meaning::Wrapper),
            };
            // A path is about the run's records, unless it leads to the code of a model.
            let is_source = has_word(&name, MODEL_WORDS) && node.as_text().is_some_and(|text| text.ends_with(".py"));
            let is_code = is_source || normalize(&name).ends_with("nameorpath") || is_among(&name, "class_path");
            let is_other_subject = !is_code && (has_word(&name, OTHER_SUBJECTS) || is_about_evaluation(&name));
            let is_neutral = !is_code && (is_harmless(&name) || has_word(&name, NEUTRAL_WORDS));
            let is_foreign = is_in_model && !self.sets_shared_key && !is_neutral;
            let path = child_path(path, &name);
            // A key that `--set` adds to the model's section gets a message of its own later.
            let is_added = is_in_model && node.origin.is_command_line() && self.in_file.descendant(&path).is_none();
            if is_known || is_added || (is_other_subject && !is_foreign) || self.mentions_assumed(&name) {
                return None;
            }

            let is_about_model = has_word(&name, MODEL_WORDS) || is_named_like_a_network(&name);
            // A reference to a section is followed only from the top level, so that a circle of references ends.
            let followed = (path.len() == 1 && is_model_section(&name)).then(|| self.interpolator.follow(node, &path));
            let followed = followed.and_then(Result::ok);
            let inner = followed.as_ref().map_or(node, |(target, _)| target);
            if entries(inner).next().is_some() {
                return self.model_under(inner, &path, is_about_model || is_foreign);
            }

            let describes: fn(&Node) -> bool = if is_about_model || is_foreign || (is_name_key && is_in_model) {
                |value| !values::is_off(value) && value.as_map().is_none()
            } else if is_name_key || words(&name).last().is_some_and(|word| is_among(word, NAME_WORDS)) {
                |value| value.as_text().is_some_and(is_named_like_a_network)
            } else {
                has_word(&name, "channels").then_some(|value: &Node| long_sides(value) > 1)?
            };
            let value = self.interpolator.resolve(node, &path).unwrap_or_else(|_| node.clone());
            let (text, is_boolean) = (value.as_text().unwrap_or_default(), values::boolean(&value).is_ok());
            // A file of weights, or a switch such as `compile_model`, would suit any model.
            let suits_any_model =
                WEIGHT_FILES.iter().any(|ending| text.ends_with(ending)) || (is_boolean && has_word(&name, "model"));
            let is_outweighed = self.sets_stages && (is_boolean || !text.contains(char::is_alphabetic));
            let counts = describes(&value) && !suits_any_model && !is_outweighed && !self.mentions_assumed(text);
            counts.then(|| (node.clone(), path))
        })
    }

    /// The first key under `section` that shows training on volumes. A 2D network may well be evaluated on volumes.
    fn volume_under(&mut self, section: &Node, path: &[String]) -> Option<NodeWithPath> {
        entries(section).filter(|(name, _)| !is_about_evaluation(name)).find_map(|(name, node)| {
            let path = child_path(path, &name);
            let shows_volume: fn(&Node) -> bool = if has_word(&name, "dim dims ndim ndims dimension dimensions") {
                |value| ["3", "3d"].contains(&values::word(value).as_str())
            } else if is_among(&name, "is_3d use_3d volumetric") {
                |value| values::boolean(value) == Ok(true)
            } else if is_among(&name, "roi_z patch_depth crop_depth") {
                |value| values::whole_number(value, MOST_CHANNELS + 1..=usize::MAX).is_ok()
            } else if is_among(&name, "roi") || (has_word(&name, "size shape") && has_word(&name, INPUT_WORDS)) {
                |value| long_sides(value) == 3
            } else {
                return self.volume_under(node, &path);
            };
            shows_volume(&self.interpolator.resolve(node, &path).ok()?).then(|| (node.clone(), path))
        })
    }

    /// `XNet` counts for `xnet2d`, but `XNet3d` and `AlexNet` do not.
    fn mentions_assumed(&self, text: &str) -> bool {
        let (text, stem) = (text.to_lowercase(), self.assumed.trim_end_matches("2d"));
        text.split(|letter: char| !letter.is_alphanumeric()).any(|word| word.starts_with(stem)) && !text.contains("3d")
    }
}

/// The keys of a section that are not disabled, or the sections in a list under their indexes.
fn entries(node: &Node) -> impl Iterator<Item = (String, &Node)> {
    let keys = node.as_map().into_iter().flatten().map(|(name, child)| (name.to_string(), child));
    let items = node.as_list().into_iter().flatten().enumerate().filter(|(_, item)| item.as_map().is_some());
    keys.filter(|(name, _)| !is_disabled(name)).chain(items.map(|(index, item)| (index.to_string(), item)))
}

/// A key such as `model.name` has the meaning of its last part.
fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// Whether a word of the text ends as the names of most networks do, as in `U-Net`, `resnet50` and `SegFormer`.
fn is_named_like_a_network(text: &str) -> bool {
    let text = text.to_lowercase().replace("imagenet", "").replace("planet", "");
    text.split(|letter: char| !letter.is_alphabetic()).any(|word| word.ends_with("net") || word.ends_with("former"))
}

/// How many numbers of a list such as `[1, 96, 96]` or `96x96x96` are too large to be the channels of an image.
fn long_sides(value: &Node) -> usize {
    let sides = values::sides(value).unwrap_or_default();
    sides.iter().filter(|side| values::whole_number(side, MOST_CHANNELS + 1..=usize::MAX).is_ok()).count()
}
