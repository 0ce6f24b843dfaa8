//! The imports of `ehca-device` point down only, through the layers that `docs/architecture.md` lists.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::Visit;
use syn::{Item, ItemMod, ItemUse, UseTree, Visibility};

/// The path of a module or an item from the crate's root.
type Name = Vec<String>;

/// One file's module. The paths are as it writes them.
#[derive(Default)]
struct Module {
    /// What each `use` brings in, by its last word.
    imports: BTreeMap<String, Name>,
    /// Everything that it names, apart from what it only passes on with `pub use`.
    uses: Vec<Name>,
}

fn flatten(tree: &UseTree, mut path: Name, leaves: &mut Vec<Name>) {
    match tree {
        UseTree::Path(step) => {
            path.push(step.ident.to_string());
            flatten(&step.tree, path, leaves);
        }
        UseTree::Name(syn::UseName { ident }) | UseTree::Rename(syn::UseRename { ident, .. }) => {
            path.extend((ident != "self").then(|| ident.to_string()));
            leaves.push(path);
        }
        UseTree::Glob(_) => leaves.push(path),
        UseTree::Group(group) => {
            (group.items.iter()).for_each(|tree| flatten(tree, path.clone(), leaves))
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        let mut leaves = Vec::new();
        flatten(&item.tree, Name::new(), &mut leaves);
        let named = leaves
            .iter()
            .map(|path| (path[path.len() - 1].clone(), path.clone()));
        self.imports.extend(named);
        if matches!(item.vis, Visibility::Inherited) {
            self.uses.extend(leaves);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.uses
                .push((path.segments.iter().map(|it| it.ident.to_string())).collect());
        }
        syn::visit::visit_path(self, path);
    }

    /// A module within a file is its tests, or a list of constants.
    fn visit_item_mod(&mut self, _: &ItemMod) {}
}

#[derive(Default)]
struct Crate(BTreeMap<Name, Module>);

impl Crate {
    fn read() -> Self {
        let mut all = Self::default();
        all.add(
            Name::new(),
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("../device/src/lib.rs"),
        );
        all
    }

    fn add(&mut self, name: Name, path: &Path) {
        let file = syn::parse_file(&std::fs::read_to_string(path).unwrap()).unwrap();
        let mut module = Module::default();
        module.visit_file(&file);
        for item in &file.items {
            if let Item::Mod(child @ ItemMod { content: None, .. }) = item
                && child.ident != "tests"
            {
                let child = child.ident.to_string();
                let folder = path.with_file_name(&child);
                let path = match folder.is_dir() {
                    true => folder.join("mod.rs"),
                    false => folder.with_extension("rs"),
                };
                self.add([name.clone(), vec![child]].concat(), &path);
            }
        }
        self.0.insert(name, module);
    }

    /// The module that defines what `path` names in module `from`, unless that is another crate's.
    fn resolve(&self, from: &Name, path: &[String]) -> Option<Name> {
        let mut at = from.clone();
        for (index, word) in path.iter().enumerate() {
            let child = [at.clone(), vec![word.clone()]].concat();
            let import = self.0[&at].imports.get(word).filter(|path| path.len() > 1);
            match (word.as_str(), import) {
                ("crate", _) => at.clear(),
                ("super", _) => drop(at.pop()),
                _ if self.0.contains_key(&child) => at = child,
                (_, Some(import)) => {
                    return self.resolve(&at, &[import, &path[index + 1..]].concat());
                }
                _ if index == 0 => return None,
                _ => break,
            }
        }
        Some(at)
    }

    /// Each file, with the other files that it uses.
    fn arrows(&self) -> BTreeMap<Name, BTreeSet<Name>> {
        let arrows = self.0.iter().map(|(name, module)| {
            let used = module
                .uses
                .iter()
                .filter_map(|path| self.resolve(name, path));
            (name.clone(), used.filter(|used| used != name).collect())
        });
        arrows.collect()
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut arrows = Crate::read().arrows();
    let name = |path: &str| path.split("::").map(String::from).collect::<Name>();
    // This one is found only by following a re-export.
    assert!(arrows[&name("fabric::step")].contains(&name("hca::traffic")));
    // A file that uses none of those that are left, or that none of them uses, is in no circle.
    loop {
        let before = arrows.clone();
        let is_used = |name: &Name| before.values().any(|used| used.contains(name));
        arrows.retain(|name, used| is_used(name) && used.iter().any(|it| before.contains_key(it)));
        if arrows.len() == before.len() {
            break;
        }
    }
    let circle: Vec<_> = arrows.keys().map(|name| name.join("::")).collect();
    assert!(circle.is_empty(), "there is a circle among {circle:?}");
}

#[test]
fn each_module_imports_only_those_that_the_architecture_lists_after_it() {
    let page = include_str!("../../docs/architecture.md");
    let table = page.split_once("| Layer | Modules |").unwrap().1;
    let rows = table
        .lines()
        .skip(2)
        .take_while(|line| line.starts_with('|'));
    let order: Vec<_> = rows
        .flat_map(|row| row.split('|').nth(2).unwrap().split('`').skip(1).step_by(2))
        .collect();
    let rank = |name: &Name| {
        let place = order.iter().position(|listed| *listed == name[0]);
        place.unwrap_or_else(|| panic!("the table of layers lacks {}", name[0]))
    };
    for (name, used) in Crate::read()
        .arrows()
        .iter()
        .filter(|(name, _)| !name.is_empty())
    {
        for used in used {
            let (from, to) = (name.join("::"), used.join("::"));
            assert!(
                !used.is_empty() && rank(name) <= rank(used),
                "{from} imports {to}, which is above it"
            );
        }
    }
}
