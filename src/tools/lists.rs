//! Lists as people write them: with spaces around the items, or a separator after the last.

/// What parts the items of a list, unless they can hold commas themselves.
const SEPARATORS: [char; 3] = [',', ';', '\n'];

pub fn items(text: &str) -> impl Iterator<Item = &str> {
    let items = text.split(SEPARATORS).map(str::trim);
    items.filter(|item| !item.is_empty())
}

/// The items of one flag, variable or string of the file.
#[derive(Clone)]
pub struct List<T>(pub Vec<T>);

/// A parser of a list with at least one item.
pub fn list_of<T>(
    parse: fn(&str) -> Result<T, String>,
) -> impl Fn(&str) -> Result<List<T>, String> + Clone {
    move |text| match items(text).map(parse).collect::<Result<Vec<_>, _>>()? {
        found if found.is_empty() => Err("it may not be empty".into()),
        found => Ok(List(found)),
    }
}

/// The items of a flag that may be repeated.
pub fn all<T>(lists: &[List<T>]) -> impl Iterator<Item = &T> {
    lists.iter().flat_map(|list| &list.0)
}
