//! Workloads that a program registers itself, with and without a description.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sweep_engine::description::{ConfigDescription, Description, IfMissing, Key, ReportDescription, ValueKind};
use sweep_engine::{Input, Model, Scope, Workload, Workloads};
use sweep_models::Segmentation;

use super::*;

/// Has a nested field, which needs a description to be set.
#[derive(Default, Serialize, Deserialize)]
struct Nested<const IS_DESCRIBED: bool> {
    net: Net,
}

#[derive(Default, Serialize, Deserialize)]
struct Net {
    width: usize,
}

impl<const IS_DESCRIBED: bool> Workload for Nested<IS_DESCRIBED> {
    fn inputs(&self) -> Vec<Input> {
        Vec::new()
    }

    fn build(&self, _: &Scope) -> sweep_engine::Result<Box<dyn Model>> {
        unreachable!("reading a config builds no model")
    }

    fn description(&self) -> Option<Description> {
        let width = Key {
            // XNet2d has `d_state` for another key, and `width` is otherwise that of an image.
            aliases: &["d_state"],
            if_missing: IfMissing::Refuse("give a width".into()),
            ..Key::new("model.width", "/net/width", ValueKind::WholeNumber { min: 1, max: 9 })
        };
        let config =
            ConfigDescription { keys: vec![width], starter_config: "width: 4".into(), set_example: "width=2".into() };
        let report = ReportDescription { title: "Nested", image_size: None, header_lines: Vec::new(), scope: "" };
        IS_DESCRIBED.then_some(Description { config, report })
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Wrapper(Segmentation);

impl Workload for Wrapper {
    fn inputs(&self) -> Vec<Input> {
        self.0.inputs()
    }

    fn build(&self, scope: &Scope) -> sweep_engine::Result<Box<dyn Model>> {
        self.0.build(scope)
    }
}

fn resolve_with(workloads: Workloads, set: &[&str]) -> Result<Resolved, String> {
    crate::config::resolve(&sets(set), &Catalog::new(workloads).unwrap()).map_err(|error| error.to_string())
}

#[test]
fn a_description_gives_the_keys_their_names_ranges_and_starter_config() {
    let resolve = |set| resolve_with(Workloads::new().with::<Nested<true>>("nested"), set);
    assert_eq!(resolve(&[]).unwrap().config.spec.settings, json!({"net": {"width": 4}}));
    assert_eq!(resolve(&["model.d_state=7"]).unwrap().value("model.width"), 7);
    assert_refused(resolve(&["model.width=10"]), "--set: model.width must be a whole number from 1 to 9");
    assert_refused(resolve(&["model.widht=1"]), "did you mean width?");
    assert_refused(resolve(&["~width"]), "starter config: give a width");
    assert_refused(resolve(&["width"]), "is not KEY=VALUE, such as width=2");
}

#[test]
fn a_nested_field_without_a_description_is_refused() {
    let resolved = resolve_with(Workloads::new().with::<Nested<false>>("nested"), &[]);
    assert_refused(resolved, "nested: the field net cannot be a config key");
}

#[test]
fn a_program_that_registers_xnet2d_itself_reads_it_as_the_command_does() {
    let set = ["d_state=8", "img_size=32x48", "loss=BCE"];
    let expected = resolve(&sets(&set)).unwrap();
    for workloads in [Workloads::new().with::<Segmentation>("xnet2d"), Workloads::new().with::<Wrapper>("xnet2d")] {
        assert_eq!(resolve_with(workloads, &set).as_ref(), Ok(&expected));
    }
}
