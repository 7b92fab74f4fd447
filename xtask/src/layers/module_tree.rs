//! A crate's modules and the paths that they mention, read from tokens so that macro arguments are included.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

const ITEM_KEYWORDS: [&str; 7] = ["const", "enum", "fn", "static", "struct", "trait", "type"];

/// The segments of a path. The crate root's module path is empty.
pub type Segments = Vec<String>;

#[derive(Default)]
pub struct Module {
    pub file: PathBuf,
    /// The paths in `use` declarations and in code, as written.
    pub references: BTreeSet<Segments>,
    item_names: BTreeSet<String>,
    imports: BTreeMap<String, Segments>,
    glob_imports: Vec<Segments>,
}

/// Excludes the items that have `#[cfg(test)]`.
#[derive(Default)]
pub struct ModuleTree {
    pub modules: BTreeMap<Segments, Module>,
}

/// The definition that a path refers to.
pub struct Resolution {
    pub module: Segments,
    /// False if the path names `module` itself.
    pub is_item: bool,
}

impl ModuleTree {
    pub fn parse_crate(root_file: &Path) -> Result<Self> {
        let mut tree = Self::default();
        tree.parse_file(root_file, root_file.parent().unwrap_or(root_file), &[])?;
        Ok(tree)
    }

    /// `directory` contains the files of the submodules.
    fn parse_file(&mut self, file: &Path, directory: &Path, module_path: &[String]) -> Result<()> {
        let source = std::fs::read_to_string(file).with_context(|| format!("failed to read {}", file.display()))?;
        let tokens = source.parse().map_err(|error| anyhow!("failed to tokenize {}: {error}", file.display()))?;
        self.get_module_mut(module_path).file = file.into();
        self.parse_tokens(tokens, directory, module_path)
    }

    fn get_module_mut(&mut self, module_path: &[String]) -> &mut Module {
        self.modules.entry(module_path.into()).or_default()
    }

    fn parse_tokens(&mut self, stream: TokenStream, directory: &Path, module_path: &[String]) -> Result<()> {
        use TokenTree::{Group, Ident, Punct};
        let tokens: Vec<_> = stream.into_iter().collect();
        let mut remaining = tokens.as_slice();
        while let [first, tail @ ..] = remaining {
            remaining = match (first, tail) {
                (Punct(_), [Group(attribute), ..]) if attribute.to_string().replace(' ', "") == "[cfg(test)]" => {
                    let is_body = |token: &_| matches!(token, Group(group) if group.delimiter() == Delimiter::Brace);
                    let end = tail.iter().position(|token| is_body(token) || is_punctuation(token, ';'));
                    end.map_or(&[], |index| &tail[index + 1..])
                }
                // A lifetime such as `'static` does not start an item.
                (Punct(quote), [Ident(_), tail @ ..]) if quote.as_char() == '\'' => tail,
                (Ident(keyword), [Group(_), tail @ ..]) if keyword == "pub" => tail,
                (Ident(keyword), [Ident(name), body, tail @ ..]) if keyword == "mod" => {
                    let (child_path, directory) = (append(module_path, name), directory.join(name.to_string()));
                    if let Group(body) = body {
                        self.get_module_mut(&child_path).file = self.get_module_mut(module_path).file.clone();
                        self.parse_tokens(body.stream(), &directory, &child_path)?;
                    } else {
                        let file = Some(directory.with_extension("rs")).filter(|file| file.exists());
                        self.parse_file(&file.unwrap_or(directory.join("mod.rs")), &directory, &child_path)?;
                    }
                    tail
                }
                // `use<..>` is a capture list.
                (Ident(keyword), [next, ..]) if keyword == "use" && !is_punctuation(next, '<') => {
                    let end = tail.iter().position(|token| is_punctuation(token, ';')).unwrap_or(tail.len());
                    self.get_module_mut(module_path).parse_use_tree(&tail[..end], Vec::new());
                    &tail[end..]
                }
                (Ident(keyword), [_, Ident(name), tail @ ..]) if keyword == "macro_rules" => {
                    self.get_module_mut(module_path).item_names.insert(name.to_string());
                    // `#[macro_export]` makes the macro available at the crate root.
                    self.get_module_mut(&[]).imports.entry(name.to_string()).or_insert(append(module_path, name));
                    tail
                }
                (Ident(keyword), [Ident(name), ..]) if is_item_keyword(keyword) => {
                    self.get_module_mut(module_path).item_names.insert(name.to_string());
                    tail
                }
                (Ident(name), _) => {
                    let (mut path, mut tail) = (vec![name.to_string()], tail);
                    while let [first, second, Ident(segment), after @ ..] = tail
                        && is_punctuation(first, ':')
                        && is_punctuation(second, ':')
                    {
                        path.push(segment.to_string());
                        tail = after;
                    }
                    self.get_module_mut(module_path).references.insert(path);
                    tail
                }
                (Group(group), _) => {
                    self.parse_tokens(group.stream(), directory, module_path)?;
                    tail
                }
                _ => tail,
            };
        }
        Ok(())
    }

    /// Resolves `path` as written in `scope`, through re-exports and glob imports. Returns `None` for a local name or
    /// a path into another crate.
    pub fn resolve_path(&self, scope: &[String], path: &[String]) -> Option<Resolution> {
        self.resolve_segments(scope, path, &mut Vec::new())
    }

    fn resolve_segments(&self, scope: &[String], path: &[String], active: &mut Vec<Segments>) -> Option<Resolution> {
        let mut module = scope.to_vec();
        for (index, segment) in path.iter().enumerate() {
            match segment.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                name => match self.resolve_name(&module, name, active) {
                    Some(resolution) if !resolution.is_item => module = resolution.module,
                    // A macro may have defined the name.
                    None if index > 0 && !self.modules[&module].imports.contains_key(name) => {
                        return Some(Resolution { module, is_item: true });
                    }
                    resolution => return resolution,
                },
            }
        }
        Some(Resolution { module, is_item: false })
    }

    /// `active` holds the lookups in progress, because imports can refer to each other.
    fn resolve_name(&self, scope: &[String], name: &str, active: &mut Vec<Segments>) -> Option<Resolution> {
        let (module, full_path) = (&self.modules[scope], append(scope, name));
        if self.modules.contains_key(&full_path) {
            return Some(Resolution { module: full_path, is_item: false });
        }
        let mut resolution = None;
        if !active.contains(&full_path) {
            active.push(full_path);
            resolution = match module.imports.get(name) {
                Some(path) => self.resolve_segments(scope, path, active),
                None if module.item_names.contains(name) => None,
                None => module.glob_imports.iter().find_map(|path| {
                    let source = self.resolve_segments(scope, path, active).filter(|source| !source.is_item)?;
                    self.resolve_name(&source.module, name, active)
                }),
            };
            active.pop();
        }
        resolution
            .or_else(|| module.item_names.contains(name).then(|| Resolution { module: scope.into(), is_item: true }))
    }
}

impl Module {
    fn parse_use_tree(&mut self, tokens: &[TokenTree], mut path: Segments) {
        let mut alias = None;
        for token in tokens {
            match token {
                TokenTree::Group(group) => {
                    let tokens: Vec<_> = group.stream().into_iter().collect();
                    let subtrees = tokens.split(|token| is_punctuation(token, ',')).filter(|it| !it.is_empty());
                    return subtrees.for_each(|subtree| self.parse_use_tree(subtree, path.clone()));
                }
                TokenTree::Ident(name) if name == "as" => {
                    alias = tokens.last().map(TokenTree::to_string);
                    break;
                }
                TokenTree::Ident(name) if name != "self" || path.is_empty() => path.push(name.to_string()),
                _ => {}
            }
        }
        if tokens.last().is_some_and(|token| is_punctuation(token, '*')) {
            self.glob_imports.push(path.clone());
        } else if let Some(name) = alias.or(path.last().cloned()) {
            self.imports.insert(name, path.clone());
        }
        self.references.insert(path);
    }
}

fn is_item_keyword(identifier: &proc_macro2::Ident) -> bool {
    ITEM_KEYWORDS.iter().any(|keyword| identifier == keyword)
}

fn is_punctuation(token: &TokenTree, expected: char) -> bool {
    matches!(token, TokenTree::Punct(punctuation) if punctuation.as_char() == expected)
}

fn append(path: &[String], name: impl ToString) -> Segments {
    path.iter().cloned().chain([name.to_string()]).collect()
}
