//! Checks that sibling modules form no import cycle, and that the directories in `LAYERS` import in one direction.

mod module_tree;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};

use crate::cargo;
use module_tree::ModuleTree;

/// Each module's submodules, lowest layer first. A submodule may import only those before it. The items of the parent
/// (`lib.rs` or `mod.rs`) are the top layer.
const LAYERS: [(&str, &str); 3] = [
    ("sluice_core", "sys model terminal state event claude_code mcp store channel relay delivery server cli chat"),
    (
        "sluice_core::chat",
        "model markdown transfer http access adapter outbound content prompts turns relay notifications inbound tools channel send setup",
    ),
    (
        "sluice_webhook",
        "rejection flags scheme authors body payload message summary filter auth translate http turns channel cli",
    ),
];

/// The dependencies between the submodules of one module: importer, imported, and one path as an example. The imported
/// name is `PARENT` for an item of the module itself.
type Graph<'a> = BTreeMap<(&'a str, String), String>;
const PARENT: &str = "super";

pub fn run() -> Result<()> {
    let metadata = cargo::read_metadata("--no-deps")?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let mut violations = Vec::new();
    for target in packages.flat_map(|package| package["targets"].as_array().into_iter().flatten()) {
        let [name, root_file] = ["name", "src_path"].map(|field| target[field].as_str().unwrap_or_default());
        if target["kind"][0] != "test" {
            violations.extend(find_violations(name, &ModuleTree::parse_crate(Path::new(root_file))?, &LAYERS));
        }
    }
    violations.iter().for_each(|violation| println!("{violation}"));
    ensure!(violations.is_empty(), "found {} layer violations; see xtask/src/layers/mod.rs", violations.len());
    Ok(())
}

fn find_violations(crate_name: &str, tree: &ModuleTree, layers: &[(&str, &str)]) -> Vec<String> {
    let mut violations = Vec::new();
    for parent in tree.modules.keys() {
        let parent_name = parent.iter().fold(crate_name.to_owned(), |name, segment| format!("{name}::{segment}"));
        let graph = build_graph(tree, parent);
        let order = layers.iter().find(|(name, _)| *name == parent_name).map(|(_, order)| *order);
        let get_layer = |name: &str| order?.split(' ').chain([PARENT]).position(|layer| layer == name);
        let children = tree.modules.keys().filter_map(|path| path.split_last().filter(|(_, prefix)| prefix == parent));
        for (child, _) in children.filter(|(child, _)| order.is_some() && get_layer(child).is_none()) {
            violations.push(format!("{parent_name}: {child} is missing from LAYERS"));
        }
        for ((importer, imported), example) in &graph {
            let problem = match (get_layer(importer), get_layer(imported)) {
                (Some(lower), Some(higher)) if lower < higher => "is a higher layer",
                (Some(_), Some(_)) => continue,
                _ if is_reachable(&graph, imported, importer) => "forms a cycle",
                _ => continue,
            };
            violations.push(format!("{parent_name}: {importer} imports {imported}, which {problem} ({example})"));
        }
    }
    violations
}

fn build_graph<'a>(tree: &'a ModuleTree, parent: &[String]) -> Graph<'a> {
    let mut graph = Graph::new();
    for (module_path, module) in &tree.modules {
        let Some([importer, ..]) = module_path.strip_prefix(parent) else { continue };
        for path in &module.references {
            // With the prefixes, a path through a sibling's re-export also depends on that sibling.
            for target in (1..=path.len()).filter_map(|length| tree.resolve_path(module_path, &path[..length])) {
                let imported = match target.module.strip_prefix(parent) {
                    Some([]) if target.is_item => PARENT,
                    Some([sibling, ..]) if sibling != importer => sibling,
                    _ => continue,
                };
                let example = || format!("{} in {}", path.join("::"), module.file.display());
                graph.entry((importer, imported.into())).or_insert_with(example);
            }
        }
    }
    graph
}

fn is_reachable(graph: &Graph, start: &str, goal: &str) -> bool {
    let (mut pending, mut visited) = (vec![start], BTreeSet::new());
    while let Some(node) = pending.pop() {
        if visited.insert(node) {
            pending
                .extend(graph.keys().filter(|(importer, _)| *importer == node).map(|(_, imported)| imported.as_str()));
        }
    }
    visited.contains(goal)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the violations in a crate named `demo`, without their examples.
    fn check_source(source: &str, layers: &[(&str, &str)]) -> Vec<String> {
        let directory = tempfile::tempdir().unwrap();
        std::fs::create_dir(directory.path().join("on_disk")).unwrap();
        let files = [("lib.rs", source), ("on_disk/mod.rs", "mod inner;"), ("on_disk/inner.rs", "use crate::a::A;")];
        files.iter().for_each(|(name, text)| std::fs::write(directory.path().join(name), text).unwrap());
        let tree = ModuleTree::parse_crate(&directory.path().join("lib.rs")).unwrap();
        find_violations("demo", &tree, layers).iter().map(|it| it.split(" (").next().unwrap().to_owned()).collect()
    }

    #[test]
    fn cycle_is_reported_for_every_import_form() {
        let references = [
            "use crate::b::B;",
            "use super::b::{self, B as Other};",
            "use crate::{Exported as _};",
            "use super::*; fn run() -> Exported {}",
            "use crate::FromGlob;",
            "fn run() { println!(\"{}\", crate::b::B); }",
            "fn run(_: &'static Exported) {} use super::*;",
            "fn run() { crate::exported_macro!(); }",
            "mod nested { use super::super::Exported; }",
        ];
        let b = "use crate::a::A; pub struct B; pub struct FromGlob; #[macro_export] macro_rules! exported_macro { () => {} }";
        for reference in references {
            let source =
                format!("pub use b::{{B as Exported, *}}; mod a {{ pub struct A; {reference} }} mod b {{ {b} }}");
            let expected = ["demo: a imports b, which forms a cycle", "demo: b imports a, which forms a cycle"];
            assert_eq!(check_source(&source, &[]), expected, "{reference}");
        }
    }

    #[test]
    fn cycle_is_reported_across_files_and_at_any_depth() {
        assert_eq!(check_source("mod on_disk; mod a { use crate::on_disk; pub struct A; }", &[]).len(), 2);
        let source = "mod outer { mod a { use super::b; } mod b { use super::c; } mod c { use super::a; } mod d { use super::a; } }";
        let expected = [("a", "b"), ("b", "c"), ("c", "a")]
            .map(|(importer, imported)| format!("demo::outer: {importer} imports {imported}, which forms a cycle"));
        assert_eq!(check_source(source, &[]), expected);
    }

    #[test]
    fn comments_strings_and_tests_are_not_dependencies() {
        let a = "/** [`crate::b`] */ pub(crate) const A: &str = \"crate::b\"; #[cfg(test)] mod tests { use crate::b; }";
        let source = format!("mod a {{ {a} }} mod b {{ use crate::a::A; }}");
        assert_eq!(check_source(&source, &[("demo", "a b")]), [""; 0]);
    }

    #[test]
    fn upward_import_and_unlisted_module_are_reported() {
        let source = "struct App; mod low { use crate::high; } mod high { use super::App; } mod extra {}";
        let expected = [
            "demo: extra is missing from LAYERS",
            "demo: high imports super, which is a higher layer",
            "demo: low imports high, which is a higher layer",
        ];
        assert_eq!(check_source(source, &[("demo", "low high")]), expected);
    }
}
