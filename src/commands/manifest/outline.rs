//! Which line of a YAML or JSON file a field is on.

use granit_parser::{Event, Parser};

use crate::api::problem::{Problem, ProblemKind, quoted};

/// A value's place in its file. An item of a list has its index for a key.
#[derive(Clone, Default)]
pub struct Outline {
    line: usize,
    key: String,
    scalar: String,
    is_list: bool,
    children: Vec<Outline>,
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
        // A key may itself contain dots, so the longest key that matches the path is the right one.
        while let Some((child, after)) =
            place.children.iter().filter_map(|it| Some((it, it.strip_key(rest)?))).min_by_key(|(_, after)| after.len())
        {
            (place, rest) = (child, after);
        }
        let is_at_fault = |child: &&Self| match &problem.kind {
            ProblemKind::InvalidEntry(text) => child.key == *text || child.scalar == *text,
            // A provider field may be written as a map with the key `value`.
            _ => child.key.eq_ignore_ascii_case("value") && !child.scalar.is_empty(),
        };
        place.children.iter().find(is_at_fault).filter(|_| rest.is_empty()).unwrap_or(place).line
    }

    fn strip_key<'a>(&self, path: &'a str) -> Option<&'a str> {
        [self.key.clone(), format!("[{}]", self.key), format!("[{}]", quoted(&self.key))].iter().find_map(|spelling| {
            let (head, rest) = path.split_at_checked(spelling.len())?;
            let is_whole = rest.is_empty() || rest.starts_with(['.', '[']);
            (is_whole && head.eq_ignore_ascii_case(spelling)).then(|| rest.strip_prefix('.').unwrap_or(rest))
        })
    }
}
