//! Which line of a YAML or JSON file a field is on.

use std::{cell::OnceCell, collections::HashMap};

use granit_parser::{Event, Parser};

use crate::api::problem::{Problem, ProblemKind, parent_fields, quoted};

/// A value's place in its file. An item of a list has its index for a key.
#[derive(Clone, Default)]
pub struct Outline {
    line: usize,
    key: String,
    scalar: String,
    is_list: bool,
    children: Vec<Outline>,
    /// It is built at the first look-up, so that a map with many faulty keys is not searched once for each.
    index: OnceCell<Box<Index>>,
}

/// Both maps give positions among an outline's children.
#[derive(Clone, Default)]
struct Index {
    /// By each way in which a field's path can spell a key, in lower case.
    by_spelling: HashMap<String, usize>,
    /// By key and by scalar value.
    by_text: HashMap<String, usize>,
}

impl Outline {
    /// One for each Kubernetes object, with lists opened. `text` starts after `lines_before` lines of its file.
    pub fn of_objects(text: &str, lines_before: usize) -> Vec<Self> {
        // Each unfinished map or list, with the key whose value comes next.
        let mut open: Vec<(Self, Option<Self>)> = Vec::new();
        let mut objects = Vec::new();
        for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
            let here = Self { line: lines_before + span.start.line(), ..Self::default() };
            let finished = match event {
                Event::MappingStart(..) | Event::SequenceStart(..) => {
                    open.push((Self { is_list: matches!(event, Event::SequenceStart(..)), ..here }, None));
                    continue;
                }
                Event::MappingEnd | Event::SequenceEnd => open.pop().unwrap_or_default().0,
                Event::Scalar(scalar, ..) => Self { scalar: scalar.into_owned(), ..here },
                Event::Alias(_) => here,
                _ => continue,
            };
            match open.last_mut() {
                None => finished.collect(&mut objects),
                Some((list, _)) if list.is_list => {
                    list.children.push(Self { key: list.children.len().to_string(), ..finished });
                }
                Some((map, pending)) => match pending.take() {
                    Some(key) => map.children.push(Self { line: key.line, key: key.scalar, ..finished }),
                    None => *pending = Some(finished),
                },
            }
        }
        objects
    }

    fn collect(mut self, objects: &mut Vec<Self>) {
        let is_list_kind = self.children.iter().any(|child| child.key == "kind" && child.scalar.ends_with("List"));
        match self.children.iter().position(|child| is_list_kind && child.key == "items" && child.is_list) {
            Some(items) => self.children.swap_remove(items).collect(objects),
            None if self.is_list => self.children.into_iter().for_each(|item| item.collect(objects)),
            None if self.children.is_empty() => {}
            None => objects.push(self),
        }
    }

    /// The line of the problem's field or, if that is absent, of the map that it belongs in.
    pub fn line_of(&self, problem: &Problem) -> usize {
        let (mut place, mut rest) = (self, problem.field.as_str());
        while let Some((child, after)) = place.child_at_start_of(rest) {
            (place, rest) = (child, after);
        }
        let at_fault = match &problem.kind {
            _ if !rest.is_empty() => None,
            ProblemKind::InvalidEntry(text) => place.index().by_text.get(text).map(|index| &place.children[*index]),
            // A provider field may be written as a map with the key `value`.
            _ => place.child_at_start_of("value").map(|(child, _)| child).filter(|child| !child.scalar.is_empty()),
        };
        at_fault.unwrap_or(place).line
    }

    /// A key may itself contain dots, so the longest key that matches the path is the right one.
    fn child_at_start_of<'a>(&self, path: &'a str) -> Option<(&Self, &'a str)> {
        parent_fields(path).rev().find_map(|head| {
            let (index, rest) = (self.index().by_spelling.get(&head.to_ascii_lowercase())?, &path[head.len()..]);
            Some((&self.children[*index], rest.strip_prefix('.').unwrap_or(rest)))
        })
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Box::<Index>::default();
            // Of two children with the same text, the first is inserted last, and so stays.
            for (position, Self { key, scalar, .. }) in self.children.iter().enumerate().rev() {
                let spellings = [key.clone(), format!("[{key}]"), format!("[{}]", quoted(key))];
                index.by_spelling.extend(spellings.map(|spelling| (spelling.to_ascii_lowercase(), position)));
                index.by_text.extend([key, scalar].map(|text| (text.clone(), position)));
            }
            index
        })
    }
}
