//! What the spelling of a name says, whatever section it is in.

/// Longer than any name that sweep knows, so that a huge key costs no time.
const MAX_COMPARED_CHARS: usize = 128;

/// Keys that are common in trainers' configs and change no memory. Some would be mistaken for typos of sweep's keys.
const HARMLESS: &str = "_partial_ _recursive_ _convert_ _delete_ _inherited_ mode modal map rl beta models datasets \
    optimizers trained foreach fused capturable maximize scheduler lr_scheduler epochs batch_size grad_clip clip_grad";

/// The keys that say which class, or which kind of thing, their section describes.
pub(super) const CLASS_KEYS: &str = "name type _target_ target class_path class_name class _name_ kind";
/// Those of the [`CLASS_KEYS`] whose value is a path that Python can import. The first that a section has is used.
pub(super) const CLASS_PATH_KEYS: [&str; 3] = ["_target_", "class_path", "target"];

/// The form in which names are compared: only the letters and digits, in lower case.
pub(super) fn normalize(name: &str) -> String {
    let start = name.chars().take(MAX_COMPARED_CHARS);
    start.filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The last part of a class's path, normalized: `torch.optim.AdamW` is `adamw`, and `lib.nets:UNet` is `unet`.
pub(super) fn class_name(path: &str) -> String {
    normalize(path.rsplit([':', '.']).next().unwrap_or_default())
}

/// JSON has no comments, so people disable a key by renaming it `#amp` or `_amp`. `_target_` is not disabled.
pub(super) fn is_disabled(name: &str) -> bool {
    name.starts_with(['#', '/', ';']) || (name.starts_with('_') && !name.ends_with('_'))
}

/// Whether an unknown key can be ignored without a warning.
pub(super) fn is_harmless(name: &str) -> bool {
    HARMLESS.split_whitespace().any(|harmless| harmless.eq_ignore_ascii_case(name))
}

/// The words of a name, in lower case: `decodeHead` and `decode_head` have the same.
pub(super) fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for letter in name.chars().take(MAX_COMPARED_CHARS) {
        if letter.is_uppercase() && spaced.ends_with(char::is_lowercase) {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphanumeric() { letter } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

/// Whether `name` is one of `known_names`, which are in lower case with spaces between them.
pub(super) fn is_among(name: &str, known_names: &str) -> bool {
    let name = normalize(name);
    known_names.split_whitespace().any(|known| known.chars().filter(|&letter| letter != '_').eq(name.chars()))
}

/// Whether one of the [`words`] of `name` is among `known_words`.
pub(super) fn has_word(name: &str, known_words: &str) -> bool {
    words(name).iter().any(|word| is_among(word, known_words))
}

/// Whether a key such as `val_dataset` is about something other than the train step.
pub(super) fn is_about_evaluation(name: &str) -> bool {
    has_word(name, "val valid validation test eval evaluation infer inference predict")
}
