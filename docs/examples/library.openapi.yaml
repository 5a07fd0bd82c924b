openapi: 3.0.3
info: {title: Library, version: "1"}
servers:
  - url: https://{branch}.library.example/v1
    variables:
      branch: {default: central}
security:
  - libraryKey: []
paths:
  /books:
    get:
      operationId: find_books
      summary: Use to search the library's books by author or subject.
      tags: [books]
      parameters:
        - name: author
          in: query
          description: Any part of the author's name.
          schema: {type: string}
        - name: subjects
          in: query
          description: Books must have all of these.
          explode: false
          schema: {type: array, items: {type: string}}
      responses:
        "200":
          description: The books that match.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Book"}}
  /books/{isbn}:
    parameters:
      - name: isbn
        in: path
        required: true
        description: Digits only.
        schema: {type: string, pattern: "^[0-9]+$"}
    put:
      operationId: save_book
      summary: Use to add a book, or to correct its details.
      tags: [books]
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Book"}
      responses:
        "204": {description: Saved.}
    delete:
      operationId: discard_book
      summary: Use to take a book out of the collection for good.
      tags: [staff]
      responses:
        "204": {description: Discarded.}
components:
  securitySchemes:
    libraryKey: {type: apiKey, in: header, name: X-Library-Key}
  schemas:
    Book:
      type: object
      required: [isbn, title]
      properties:
        isbn: {type: string, readOnly: true}
        title: {type: string, description: As on the cover.}
        year: {type: integer, nullable: true, description: Of first publication.}
        sequel: {$ref: "#/components/schemas/Book"}
